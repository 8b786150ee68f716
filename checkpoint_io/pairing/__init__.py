"""Which stored value goes to which live one: restore rules, and the pairing of layers."""
