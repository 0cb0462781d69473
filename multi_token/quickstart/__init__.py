"""From nothing to a served model that hears, with one command."""
