"""Finds servables and their versions, and keeps the loaded ones in step with the wanted ones.

A new version passes through these modules in order:

    repository    asks the sources which names to serve, and gives each name's reconciler its turn
    reconciler    looks at one name's files, and carries out the plan
    plan          says, as a pure function, what to load, what to keep and which version is the default
    loader        builds a copy in this process, and has `rollouts.checks` check it
    catalog       shows the result to requests

The first three decide, and exist once in a server. The last two obey, and exist in every process that answers
requests. `versions` has the plain data that passes between them.
"""
