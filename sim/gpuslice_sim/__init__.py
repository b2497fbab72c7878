"""The simulated NVIDIA driver, fleet files and the demo. All of it is private."""
