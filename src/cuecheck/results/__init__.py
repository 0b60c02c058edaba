"""What an audit records, and how it is saved and opened."""
