"""How attacks meet defenses: who is billed for what, and what counts as a success."""
