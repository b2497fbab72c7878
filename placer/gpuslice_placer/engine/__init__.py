"""Decisions. Events and a time go in; changes come out. No clock, socket, disk or asyncio."""
