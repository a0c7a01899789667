"""Reading, slicing and checking data."""
