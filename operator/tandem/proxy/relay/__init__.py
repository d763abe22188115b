"""HTTP/1.1 on uvloop and httptools, with a plain async interface for the code above it.

A token goes from one socket to the other inside one callback, with no task switch: that is what makes the
relay cheap. Bodies pass untouched. Framing and hop-by-hop headers are each hop's own.
"""
