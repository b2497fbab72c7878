"""Notifications by mail, chat and webhook. Read `notifier.py` first.

`user_events.py` and `alerts.py` say what is worth a message, and `channel.py` when it is sent. To tell a user of
anything else, call `State.notify_user` within the event.
"""
