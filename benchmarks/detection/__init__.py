"""How many planted faults convcheck catches, and how many healthy runs it lets pass."""
