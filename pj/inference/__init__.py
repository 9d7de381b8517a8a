"""Asking a judge, in this process or on a server, without paying twice for a reply. Start at judge.py."""
