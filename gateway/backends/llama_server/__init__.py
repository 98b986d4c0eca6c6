"""Gives a llama-server what our engine has. Start at `driver.py`.

| Module | Job |
| --- | --- |
| `process` | Which process is answering, what it computes, and whether that is still so |
| `examination`, `trials` | Find that out by trying the server |
| `tenants` | Whose prompts the process holds, and so whether it needs the guard |
| `slots` | Which slots are free, and their leases |
| `holding` | Holds the slots that one request may use |
| `leased_slot` | Gets one slot ready for a request |
| `guard`, `proofs`, `abandoned` | Keep a request from reaching another tenant's tokens |
| `slot_files`, `rotation` | Saves and restores slots, within a budget |
| `answers` | Makes its replies and refusals those of the engine |
| `advice` | Says what a server's flags cost |
| `supervised` | Saves the slots of a server that the gateway itself starts and stops |
| `swapping` | Loads the models of a server in router mode |
"""
