"""What every part uses: errors, argument checks, warnings and the lifetime of threads."""
