"""The one page that sums up several results directories."""
