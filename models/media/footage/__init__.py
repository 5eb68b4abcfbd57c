"""Videos as recordings: their order, their times of day, and time ranges across them."""
