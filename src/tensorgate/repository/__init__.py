"""Finds servables and their versions, and keeps the loaded ones in step with the wanted ones."""
