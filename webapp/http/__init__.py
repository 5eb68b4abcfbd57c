"""What every route needs: errors, limits, headers, languages and the log."""
