"""What the built-in tools do. Imported when they are first asked for."""
