//! Parsing the values of flags, such as URLs and durations, as Go does.

use retcd_config::{Url, parse_duration};

#[test]
fn urls_print_as_in_go() {
    for (text, printed, host, port) in [
        (" HTTP://Host.Example:80 ", "http://Host.Example:80", "Host.Example", 80),
        ("https://[::1]:02379", "https://[::1]:02379", "::1", 2379),
        ("http://[fe80::1%25eth0]:1", "http://[fe80::1%25eth0]:1", "fe80::1%eth0", 1),
        ("unix://localhost:2379", "unix://localhost:2379", "localhost", 2379),
        ("unixs:///run/a b", "unixs:///run/a%20b", "", 0),
    ] {
        let url: Url = text.parse().unwrap();
        assert_eq!((url.to_string().as_str(), url.host(), url.port()), (printed, host, port));
        assert_eq!(url.is_tls(), printed.contains("s:"));
    }
    for text in [
        "",
        "a:1",
        "http://a",
        "http://a:1/",
        "http://::1:1",
        "http://a:65536",
        "http:a:1",
        "unix://",
        "unix:///%+f",
    ] {
        assert!(text.parse::<Url>().is_err(), "{text}");
    }
}

#[test]
fn unix_urls_name_a_file() {
    for (text, path) in
        [("unix://a:1", "a:1"), ("unix:///r/a%20b", "/r/a b"), ("unix:/r/a", "/r/a"), ("unix:a", "a")]
    {
        assert_eq!(text.parse::<Url>().unwrap().unix_path().to_str(), Some(path));
    }
}

#[test]
fn durations_read_as_in_go() {
    for (text, nanos) in
        [("0", 0), ("1h1.5s", 3_601_500_000_000), (".5ms", 500_000), ("+2µs", 2000), ("-1s", 0)]
    {
        assert_eq!(parse_duration(text).unwrap().as_nanos(), nanos, "{text}");
    }
    for text in ["", "5", "s", ".s", "1d", "1s2", "1.2.3s", "1 s", "2562048h"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn no_value_of_any_flag_panics() {
    let help = retcd_config::help();
    let flags: Vec<_> =
        help.lines().filter_map(|line| line.strip_prefix("  --")?.split(' ').next()).collect();
    let pieces = [
        "",
        "0",
        "-",
        "9223372036854775807",
        "h",
        ".",
        ",",
        "=",
        "http://",
        "unix:",
        "%",
        "é",
        "[",
        ":",
        "1e9",
    ];
    retcd_testkit::for_seeds(10, |rng| {
        for flag in &flags {
            let text: String = (0..rng.usize(..5)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            if let Err(error) = retcd_config::parse(&[format!("--{flag}={text}")], &[]) {
                assert!(error.to_string().len() > 20, "--{flag}={text}: {error}");
            }
        }
    });
}
