"""What the LangChain and LangGraph adapters share."""
