#!/bin/sh
# Starts a package that the policy names from cellgate's read-only copy. Anything else goes to the real program.

start_if_named() {
    package='' command='' commands='' usual=''
    while [ $# -gt 0 ]; do
        case $1 in
        -y | --yes | -q | --quiet | --silent | --no-install | --prefer-offline | --offline | --isolated) ;;
        --package=* | --from=*) [ -z "$package" ] || return; package=${1#*=} ;;
        --package | --from | -p)
            # To uvx, -p is the version of Python.
            [ $# -gt 1 ] && [ -z "$package" ] && [ "${0##*/} $1" != 'uvx -p' ] || return
            package=$2
            shift
            ;;
        --) shift; break ;;
        -*) return ;;
        *) break ;;
        esac
        shift
    done
    [ $# -gt 0 ] || return
    if [ -n "$package" ]; then command=$1; else package=$1; fi
    shift
    case $package in
    #@CASES@
    *) return ;;
    esac
    [ -x "$commands/${command:-$usual}" ] && exec "$commands/${command:-$usual}" "$@"
}

start_if_named "$@"
exec @REAL@ "$@"
