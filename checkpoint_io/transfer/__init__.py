"""Where a save gets its values, and where a restore puts them."""
