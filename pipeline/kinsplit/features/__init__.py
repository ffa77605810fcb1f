"""What only some jobs use. Each feature gives the stages constraints, or adds files."""
