"""What a user's code reads while it runs, as in a build system's dependency file.

It needs only the standard library of Python 3.10, since an outside trainer's interpreter imports it too.
"""
