"""What can be done to a conversation, and the answers that are being written."""
