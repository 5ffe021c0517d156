"""What every model that chats has in common."""
