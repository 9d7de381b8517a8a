"""Asking a model, in this process or on a server, without ever paying twice for a reply."""
