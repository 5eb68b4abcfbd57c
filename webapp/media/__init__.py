"""The files of the message box and of conversations: choosing, previewing and serving them."""
