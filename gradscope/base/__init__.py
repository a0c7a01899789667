"""What every other folder uses: errors and messages, the shared options, the machine."""
