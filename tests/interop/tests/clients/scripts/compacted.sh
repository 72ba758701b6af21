ctl compact 5 --physical
ctl get a --rev 2
ctl watch a --rev 2
