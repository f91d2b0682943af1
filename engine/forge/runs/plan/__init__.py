"""A run gone through from the store alone: what `forge plan` and `forge store` are made of."""
