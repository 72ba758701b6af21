ctl options | grep -o -e '^ *\(-., \)\?--[a-z-]*' | tr -d ' ' | grep -v help | sort
for shell in bash zsh fish powershell sh; do ctl completion $shell >script; echo $? $(head -c 1 script | wc -c); done
~ctl check datascale --auto-compact --auto-defrag
~check_perf --auto-compact
~ctl downgrade enable 3.6
~ctl downgrade cancel
