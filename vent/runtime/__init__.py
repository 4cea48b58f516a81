"""Runtime support: errors, settings, progress reporting, deadlines and threads."""
