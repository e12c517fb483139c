"""Programs with no bug, about half of which end worse in half precision. Does a short check tell which?"""
