//! No text panics, and whatever parses reads back from its own display.
#![no_main]

use tower_sliding_window::Quota;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(quota) = text.parse::<Quota>() {
        assert_eq!(quota.to_string().parse(), Ok(quota));
    }
});
