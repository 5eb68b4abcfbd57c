"""What the server keeps: conversations, their files, and where media may be read."""
