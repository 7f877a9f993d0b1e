"""What a sandbox reaches: allowed hosts through a proxy, or the public internet."""
