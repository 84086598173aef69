"""Built-in tasks, written as a user would write them."""
