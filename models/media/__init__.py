"""From files to upright RGB frames with true timestamps, sized to a token budget."""
