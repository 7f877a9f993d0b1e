"""`farhand mcp`: the tools that an agent runs and watches jobs with."""
