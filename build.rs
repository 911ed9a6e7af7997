//! Copies the manual for the `guide` module, with links that work in rustdoc.
//!
//! The Markdown files link to each other by path, which only works in the repository.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR");
    let mut pages = vec!["README.md".into(), "CHANGELOG.md".into()];
    for entry in fs::read_dir("docs")? {
        pages.push(entry?.path());
    }
    for page in pages.iter().filter(|page| page.extension().is_some_and(|it| it == "md")) {
        println!("cargo::rerun-if-changed={}", page.display());
        let name = page.file_name().expect("a page is a file");
        fs::write(Path::new(&out).join(name), for_rustdoc(&fs::read_to_string(page)?)?)?;
    }
    println!("cargo::rerun-if-changed=docs");
    Ok(())
}

fn for_rustdoc(markdown: &str) -> io::Result<String> {
    let (mut page, mut is_code) = (String::new(), false);
    for line in markdown.lines() {
        is_code ^= line.starts_with("```");
        match line.split_once("](") {
            _ if is_code => page += line,
            // rustdoc copies no files, so a chart goes into the page.
            Some((_, file)) if line.starts_with("![") => {
                page += &fs::read_to_string(Path::new("docs").join(file.trim_end_matches(')')))?;
            }
            _ => page += &with_rustdoc_links(line),
        }
        page.push('\n');
    }
    Ok(page)
}

fn with_rustdoc_links(line: &str) -> String {
    let mut parts = line.split("](");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |line, part| {
        let (target, rest) = part.split_once(')').expect("a link's target ends on its line");
        format!("{line}]({}){rest}", rustdoc_target(target))
    })
}

fn rustdoc_target(target: &str) -> String {
    const SOURCE: &str = concat!(
        "https://docs.rs/crate/",
        env!("CARGO_PKG_NAME"),
        "/",
        env!("CARGO_PKG_VERSION"),
        "/source"
    );

    let path = target.trim_start_matches("../");
    match path.trim_start_matches("docs/").split_once(".md") {
        _ if target.starts_with('#') || target.contains("://") => target.to_owned(),
        Some(("README", anchor)) => format!("crate::guide{anchor}"),
        Some((page, anchor)) => {
            format!("crate::guide::{}{anchor}", page.to_lowercase().replace('-', "_"))
        }
        None => format!("{SOURCE}/{path}"),
    }
}
