"""Forebay's parts for other projects' interfaces. Their private names are used only here."""
