//! Picks the limits that apply to a request, by its method and by each reading of its path.

use http::uri::PathAndQuery;
use http::{Uri, request};

use super::member::Member;
use super::routes::{Route, Sent, Table, other_readings};
use crate::limiter::Group;
use crate::{Error, ErrorKind, Key, Limiter};

/// The index of the member that found no key, and the error.
pub(super) type Failure = (usize, Error);

pub(super) struct Selector {
    /// The routes of all members. A route's owner is its member's index.
    routes: Table<Option<Limiter>>,
    /// The members that also apply where none of their routes does.
    everywhere: Vec<usize>,
    has_hooks: bool,
    expected_limits: usize,
}

/// A member's index, and the limiter of its route if that has one of its own.
pub(super) type Choice<'a> = (usize, Option<&'a Limiter>);

/// The state of one request while each reading of its path is tried.
struct Selection<'a, 'b> {
    members: &'a [Member],
    group: &'b mut Group<'a>,
    /// The dry runs that found no key. Looking again for each reading could be slow.
    keyless: Vec<usize>,
    /// The keys that differ by route: the member's index, the route, and the whole key.
    keys_by_route: Vec<(usize, Key, Key)>,
}

impl Selector {
    /// `None` if the path makes no difference to these members.
    pub(super) fn new(members: &[Member]) -> Option<Self> {
        let routes = members.iter().enumerate().flat_map(|(owner, member)| {
            let routes = member.routes.iter().cloned();
            routes.map(move |(pattern, value)| Route { owner, pattern, value })
        });
        let has_hooks = members.iter().any(Member::has_hooks);
        let has_routes = members.iter().any(|it| it.routes_only || !it.routes.is_empty());
        let everywhere: Vec<_> =
            (0..members.len()).filter(|&at| !members[at].routes_only).collect();
        (has_hooks || has_routes).then(|| Self {
            routes: routes.collect(),
            expected_limits: members.len().min(everywhere.len() + 1),
            everywhere,
            has_hooks,
        })
    }

    /// About how many limits a request has.
    pub(super) fn expected_limits(&self) -> usize {
        self.expected_limits
    }

    /// Adds each limit that applies to `group`, once.
    #[inline]
    pub(super) fn select_limits<'a>(
        &'a self,
        members: &'a [Member],
        request: &mut request::Parts,
        group: &mut Group<'a>,
    ) -> Result<(), Failure> {
        let mut selection =
            Selection { members, group, keyless: Vec::new(), keys_by_route: Vec::new() };
        match other_readings(request.uri.path()) {
            Ok(readings) if readings.is_empty() => self.ask_all(&mut selection, request, false)?,
            readings => self.ask_readings(&mut selection, request, readings)?,
        }
        group.sort_by_member();
        Ok(())
    }

    #[inline(never)]
    fn ask_readings<'a>(
        &'a self,
        selection: &mut Selection<'a, '_>,
        request: &mut request::Parts,
        readings: Result<Vec<String>, Error>,
    ) -> Result<(), Failure> {
        let uris = readings.and_then(|readings| {
            let uris: Result<Vec<_>, _> =
                readings.iter().map(|path| with_path(&request.uri, path)).collect();
            request.extensions.insert(Sent { uri: request.uri.clone(), readings });
            uris
        });
        let asked = self.ask_all(selection, request, false).and_then(|()| match uris {
            Ok(uris) => uris.into_iter().try_for_each(|mut uri| {
                with_uri(request, &mut uri, |request| self.ask_all(selection, request, true))
            }),
            // A dry run refuses nothing, not even a path that it cannot clean.
            Err(error) => {
                let enforced = selection.members.iter().position(|member| !member.dry_run);
                enforced.map_or(Ok(()), |member_index| Err((member_index, error)))
            }
        });
        request.extensions.remove::<Sent>();
        asked
    }

    /// Adds the limits that match the request's current URI, which may be one of its readings.
    #[inline(always)]
    fn ask_all<'a>(
        &'a self,
        selection: &mut Selection<'a, '_>,
        request: &mut request::Parts,
        may_repeat: bool,
    ) -> Result<(), Failure> {
        let path = request.uri.path();
        let may_be_trimmed = self.has_hooks && path.len() > 1 && path.ends_with('/');
        let mut with_hooks = Vec::new();
        let mut ask = |choice: Choice<'a>, may_repeat| {
            if may_be_trimmed && selection.members[choice.0].has_hooks() {
                with_hooks.push(choice);
            }
            selection.ask(choice, request, may_repeat)
        };
        let found = self.routes.find(&request.method, path);
        for &member_index in &self.everywhere {
            if !found.iter().any(|route| route.owner == member_index) {
                ask((member_index, None), may_repeat)?;
            }
        }
        for route in found.iter() {
            ask((route.owner, route.value.as_ref()), may_repeat)?;
        }
        for route in self.routes.find_slash_variants(request, path, &found).iter() {
            ask((route.owner, route.value.as_ref()), true)?;
        }
        if with_hooks.is_empty() { Ok(()) } else { selection.ask_trimmed(&with_hooks, request) }
    }
}

impl<'a> Selection<'a, '_> {
    #[inline(always)]
    fn ask(
        &mut self,
        choice: Choice<'a>,
        request: &request::Parts,
        may_repeat: bool,
    ) -> Result<(), Failure> {
        let (member_index, member) = (choice.0, &self.members[choice.0]);
        if self.keyless.contains(&member_index) {
            return Ok(());
        }
        // Finding a key can take as long as cleaning the path, so another reading reuses it.
        let key = |group: &Group| match &member.route_key {
            _ if !may_repeat => member.extractor.extract(request),
            None => match group.parts().iter().find(|part| part.member_index == member_index) {
                Some(earlier) => Ok(earlier.key),
                None => member.extractor.extract(request),
            },
            Some(route) => {
                let (route, known) = (route.extract(request)?, &mut self.keys_by_route);
                match known.iter().find(|it| (it.0, it.1) == (member_index, route)) {
                    Some(&(.., key)) => Ok(key),
                    None => (member.extractor.extract(request))
                        .inspect(|&key| known.push((member_index, route, key))),
                }
            }
        };
        member.ask(choice, request, key, (self.group, may_repeat)).or_else(|error| {
            self.keyless.push(member_index);
            member.handle_key_error(member_index, error)
        })
    }

    /// Charges `/login/` as `/login` too, if a hook singles `/login` out, since the service may
    /// trim the slash.
    ///
    /// A hook's default answer must not be carried over like that, or a `skip_if` for `/health/`
    /// would be undone by `/health`. So the hook is also asked about the made-up `/login~`. If that
    /// gets the same answer as `/login`, the answer is only its default.
    #[inline(never)]
    fn ask_trimmed(
        &mut self,
        choices: &[Choice<'a>],
        request: &mut request::Parts,
    ) -> Result<(), Failure> {
        let path = request.uri.path().trim_end_matches('/');
        let Ok(mut trimmed) = with_path(&request.uri, path) else { return Ok(()) };
        for &choice in choices {
            let hook_results = |request: &mut request::Parts| {
                self.members[choice.0].hook_results(choice.1, request)
            };
            let trimmed_results = with_uri(request, &mut trimmed, hook_results);
            if trimmed_results != hook_results(request)
                && let Ok(mut other) = with_path(&trimmed, &[trimmed.path(), "~"].concat())
                && trimmed_results != with_uri(request, &mut other, hook_results)
            {
                with_uri(request, &mut trimmed, |request| self.ask(choice, request, true))?;
            }
        }
        Ok(())
    }
}

fn with_path(uri: &Uri, path: &str) -> Result<Uri, Error> {
    let target = uri.query().map_or_else(|| path.to_owned(), |query| [path, "?", query].concat());
    let mut parts = uri.clone().into_parts();
    let uri = PathAndQuery::try_from(target).ok().and_then(|target| {
        parts.path_and_query = Some(target);
        Uri::from_parts(parts).ok()
    });
    uri.ok_or(Error::new(ErrorKind::InvalidKey, "the URI is too long once its path is cleaned"))
}

/// Lets hooks see another URI, and puts the request's own back.
fn with_uri<T>(
    request: &mut request::Parts,
    uri: &mut Uri,
    run: impl FnOnce(&mut request::Parts) -> T,
) -> T {
    std::mem::swap(&mut request.uri, uri);
    let result = run(request);
    std::mem::swap(&mut request.uri, uri);
    result
}
