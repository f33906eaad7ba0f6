"""Conversations: their messages, chat templates and token ids."""
