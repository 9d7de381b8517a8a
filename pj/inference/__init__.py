"""Asking a model, in this process or on a server, without ever paying twice for a reply.

calls.py    Call, Reply, and what a Model must offer
ask.py      takes what saved_replies.py has, and asks the model for the rest
local.py    a Model in this process, whose weights locate.py finds
launcher.py starts a process for each GPU
server.py   a Model on a server: endpoint.py reaches it, and chat_api.py speaks its format
"""
