"""Teams of workers and their shares, with no framework."""
