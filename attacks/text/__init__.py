"""Word substitution: the search, candidate generators and constraints."""
