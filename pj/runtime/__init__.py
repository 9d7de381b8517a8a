"""Processes, devices, errors and files on disk. Nothing here knows about models or data."""
