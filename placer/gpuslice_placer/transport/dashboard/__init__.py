"""The files of the dashboard's page. `transport/http_dashboard.py` serves them."""
