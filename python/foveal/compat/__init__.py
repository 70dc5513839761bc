"""Stand-ins for other libraries' attention. Import the one that you need."""
