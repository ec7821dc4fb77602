"""Loss functions, with their backward ops."""
