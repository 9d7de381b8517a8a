"""Run a judge in this process or on a server, and cache its replies. Start at judge.py."""
