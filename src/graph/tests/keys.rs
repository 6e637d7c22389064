//! An operation's key has all of the operation and its inputs, and nothing of its site.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::dice::Dice;
use crate::documents::lockfile::Lock;
use crate::documents::manifest::{Network, Provided};
use crate::format::Format;
use crate::graph::operation::*;
use crate::graph::{CacheMount, EmptyLayer, Graph, Inputs, Program, Role, Run, Site, Surroundings, key_of};
use crate::inputs::transfer::Transfer;
use crate::machine::sandbox::LeftOut;
use crate::oci::image::{Location, Platform};
use crate::platform::store::Digest;
use crate::report::Problem;

const EVERY_KEY: &str = include_str!("../../../tests/fixtures/release-2/every-key.lock");

/// Two locks that differ in each of their parts.
static LOCKS: LazyLock<[Lock; 2]> = LazyLock::new(|| {
    let other = EVERY_KEY.replace("00000000000000000", "0000000000000000f").replace("\"/", "\"/other/");
    [EVERY_KEY, &other].map(|text| toml::from_str(text).unwrap())
});

fn lock(dice: &mut Dice) -> &'static Lock {
    &LOCKS[dice.below(2)]
}

fn maybe<T>(dice: &mut Dice, make: impl FnOnce(&mut Dice) -> T) -> Option<T> {
    (dice.below(3) > 0).then(|| make(dice))
}

fn variables(dice: &mut Dice) -> BTreeMap<String, String> {
    [(dice.word(), dice.word())].into()
}

fn provided(dice: &mut Dice) -> Vec<Provided> {
    vec![format!("{}=={}", dice.word(), dice.below(9)).parse().unwrap()]
}

fn key(operation: &Operation) -> Digest {
    key_of(operation, &Inputs::new()).unwrap()
}

/// Makes a value of the type, changes each field in turn, and expects another key each time. The fields are those of
/// a struct expression, so one that is missing here does not compile. Gives one of the operations.
macro_rules! each_field {
    ($dice:ident, $operation:expr, $type:ident { $($field:ident: $value:expr),+ $(,)? }) => {{
        let first = $type { $($field: $value),+ };
        $(
            let is_other = |value: &$type| format!("{value:?}") != format!("{first:?}");
            let with_new_field = |_| {
                let mut changed = first.clone();
                changed.$field = $value;
                changed
            };
            let name = concat!(stringify!($type), ".", stringify!($field));
            let changed = (0..100).map(with_new_field).find(is_other).expect(name);
            assert_ne!(key(&$operation(first.clone().into())), key(&$operation(changed.into())), "{name}");
        )+
        $operation(first.into())
    }};
}

fn model(dice: &mut Dice) -> Model {
    let pin = lock(dice).models.values().next().unwrap().clone();
    Model { shards: vec![pin.files.clone()], pin, variables: variables(dice) }
}

fn program(dice: &mut Dice) -> Program {
    // One text, so that only the kind and the shell tell these apart.
    let line = |shell| Program::Line { shell, line: "a".into() };
    let shell = vec![dice.word()];
    dice.one_of(&[Program::Script("a".into()), Program::Words(vec!["a".into()]), line(None), line(Some(shell))])
}

fn origin(dice: &mut Dice) -> Origin {
    let image = Origin::Image { location: Location::Digest(dice.digest()), digest: dice.digest() };
    let bootstrap = Origin::Bootstrap(lock(dice).apt.clone().unwrap());
    dice.one_of(&[Origin::Nothing, Origin::Below, image, bootstrap])
}

fn copy_of(transfer: Transfer) -> Operation {
    Operation::Copy(Copy { transfer, empty_layer: EmptyLayer::Kept })
}

/// One operation of each kind that has fields of its own.
fn change_each_field(dice: &mut Dice) -> Vec<Operation> {
    let formats = [Format::FIRST, Format::SECOND, Format::NEWEST];
    let empty_layers = [EmptyLayer::Kept, EmptyLayer::Dropped];
    vec![
        each_field!(
            dice,
            Operation::Source,
            Source {
                format: dice.one_of(&formats),
                name: dice.parsed(),
                pin: lock(dice).sources.values().next().unwrap().clone(),
            }
        ),
        each_field!(
            dice,
            Operation::Base,
            Base {
                format: dice.one_of(&formats),
                platform: dice.one_of(&[Platform::Amd64, Platform::Arm64]),
                origin: origin(dice),
                most_layers: maybe(dice, |dice| dice.below(120)),
                is_loose: dice.one_of(&[false, true]),
            }
        ),
        each_field!(
            dice,
            Operation::Conda,
            Conda { plan: lock(dice).conda.clone().unwrap(), layers: vec![lock(dice).conda.clone().unwrap().packages] }
        ),
        each_field!(
            dice,
            Operation::Variables,
            Variables { variables: variables(dice), workdir: maybe(dice, Dice::word) }
        ),
        each_field!(
            dice,
            Operation::Tools,
            Tools {
                debs: lock(dice).apt.clone(),
                wheels: lock(dice).steps[0].pip.clone(),
                scheme: maybe(dice, |dice| lock(dice).pip.clone().unwrap().python),
                recipes: lock(dice).recipes.clone(),
            }
        ),
        each_field!(
            dice,
            Operation::Prepare,
            Prepare {
                user: lock(dice).user.clone(),
                other_user: lock(dice).user.as_ref().map(|user| user.wish()),
                packages: lock(dice).pip.clone(),
                recipes: lock(dice).recipes.clone(),
                provided: provided(dice),
                later_copies: lock(dice).copies.clone(),
            }
        ),
        each_field!(
            dice,
            Operation::Wheels,
            Wheels {
                layers: vec![vec![dice.parsed()]],
                layers_after_removal: maybe(dice, |dice| vec![vec![dice.parsed()]]).ok_or(Problem::usage("a")),
                place: dice.one_of(&[PlaceOfWheels::Alone, PlaceOfWheels::BelowSteps, PlaceOfWheels::AboveSteps]),
            }
        ),
        each_field!(
            dice,
            Operation::Copy,
            Copy { transfer: lock(dice).steps[0].copy.clone().unwrap(), empty_layer: dice.one_of(&empty_layers) }
        ),
        each_field!(
            dice,
            copy_of,
            Transfer {
                context: maybe(dice, Dice::parsed),
                ignore: maybe(dice, Dice::parsed),
                source: maybe(dice, Dice::parsed),
                text: maybe(dice, Dice::word),
                from: vec![dice.word()],
                to: dice.word(),
                exclude: vec![dice.word()],
                owner: maybe(dice, Dice::word),
                mode: maybe(dice, |dice| dice.one_of(&["600", "755", "u+x"]).parse().unwrap()),
                unpack: dice.one_of(&[false, true]),
                parents: dice.one_of(&[false, true]),
                pack: maybe(dice, Dice::digest),
                has_locks_of_manifests: dice.one_of(&[false, true]),
            }
        ),
        each_field!(
            dice,
            Operation::Run,
            Run {
                program: program(dice),
                surroundings: dice.one_of(&[Surroundings::Fixed, Surroundings::OfImage]),
                user: maybe(dice, Dice::word),
                workdir: maybe(dice, Dice::word),
                variables: [(dice.parsed(), dice.word())].into(),
                secrets: [dice.parsed()].into(),
                network: maybe(dice, |_| Network::Record),
                sources: vec![dice.parsed()],
                mounts: lock(dice).steps[0].mounts.clone(),
                has_cache: dice.one_of(&[false, true]),
                caches: vec![CacheMount {
                    id: dice.word(),
                    to: dice.word(),
                    is_locked: dice.one_of(&[false, true]),
                    is_seeded: dice.one_of(&[false, true])
                }],
                wheels: vec![dice.word()],
                outputs: vec![dice.word()],
                leaves_out: dice.one_of(&[LeftOut::Scratch, LeftOut::Traces]),
                empty_layer: dice.one_of(&empty_layers),
            }
        ),
        each_field!(
            dice,
            Operation::StepWheels,
            StepWheels { provided: provided(dice), still_to_come: provided(dice) }
        ),
        each_field!(
            dice,
            Operation::Model,
            Model { pin: model(dice).pin, shards: model(dice).shards, variables: variables(dice) }
        ),
        each_field!(
            dice,
            Operation::Describe,
            Describe {
                lock: lock(dice).clone(),
                downloads: maybe(dice, variables).map_or(Downloads::AsStated, |hidden| Downloads::AsSeen { hidden }),
            }
        ),
        each_field!(
            dice,
            Operation::Finish,
            Finish {
                settings: lock(dice).image.clone(),
                variables: maybe(dice, variables),
                annotations: variables(dice),
                zstd_from: maybe(dice, |dice| dice.below(9)),
            }
        ),
    ]
}

#[test]
fn a_change_to_any_field_of_any_operation_changes_its_key() {
    for seed in 0..8 {
        let dice = &mut Dice::new(seed);
        let keys: std::collections::BTreeSet<_> = change_each_field(dice).iter().map(key).collect();
        assert_eq!(keys.len(), 14);
    }
}

/// The operations that hold a lock's parts whole. With `Describe`, that is all of the lock.
fn holders_of(lock: &Lock) -> Vec<Operation> {
    let model = |pin: &_| Model { pin: Clone::clone(pin), shards: Vec::new(), variables: BTreeMap::new() };
    let mut all = vec![
        Operation::Weights(lock.models.values().map(model).collect()),
        Operation::Describe(Describe { lock: lock.clone(), downloads: Downloads::AsStated }.into()),
    ];
    all.extend(lock.apt.clone().map(Operation::Apt));
    all.extend(lock.copies.iter().cloned().map(Operation::Place));
    all
}

/// Finds a field deep in an operation that is not serialized. `Debug` shows every field.
#[test]
fn a_change_to_any_value_of_a_pin_changes_the_key() {
    let lines: Vec<_> = EVERY_KEY.lines().collect();
    let before = holders_of(&LOCKS[0]).into_iter().map(|operation| (format!("{operation:?}"), key(&operation)));
    let before: Vec<_> = before.collect();
    let mut changes = 0;
    for (number, line) in lines.iter().enumerate() {
        let Some((name, value)) = line.split_once(" = ") else { continue };
        let other = match value {
            "true" => "false".to_owned(),
            _ if value.contains(['0', '1']) => value.replace('1', "2").replace("00", "01"),
            _ => value.replace('a', "c"),
        };
        let text = [&lines[..number], &[&*format!("{name} = {other}")], &lines[number + 1..]].concat().join("\n");
        let Ok(lock) = toml::from_str::<Lock>(&text) else { continue };
        for (operation, (shown, earlier_key)) in holders_of(&lock).iter().zip(&before) {
            if format!("{operation:?}") != *shown {
                assert_ne!(key(operation), *earlier_key, "line {}: {line}", number + 1);
                changes += 1;
            }
        }
    }
    assert!(changes > 200, "{changes}");
}

#[test]
fn an_input_counts_by_its_content_and_its_role() {
    let operation = Operation::Weights(Vec::new());
    let named = |name: &str| Role::Named(name.parse().unwrap());
    let inputs = [(Role::Below, "1"), (Role::Below, "2"), (Role::Tools, "1"), (named("a"), "1"), (named("b"), "1")];
    let keys = inputs.map(|(role, content)| key_of(&operation, &[(role, Digest::of(content))].into()).unwrap());
    assert_eq!(std::collections::BTreeSet::from(keys).len(), keys.len());
}

#[test]
fn equal_work_is_one_node_wherever_it_is_written() {
    let mut graph = Graph::default();
    let mut add = |site| graph.add(Operation::Weights(Vec::new()), Inputs::new(), site).unwrap();
    let first = add(Site::default());
    assert_eq!(add(Site { place: Some("line 9".into()), stage: Some("other".into()), ..Site::default() }), first);
    assert_ne!(add(Site { label: "another history".into(), ..Site::default() }), first);
}
