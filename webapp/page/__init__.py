"""The page: its layout, what its controls do, and the HTML that it shows."""
