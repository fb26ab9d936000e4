"""What training would find, write and need, told without loading any weights."""
