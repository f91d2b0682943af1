# Each team has its specialists and four tasks. An answer is right if it holds every text in `expected`.
# The agent's prompts were tuned on all but the teams that are held out.
weather:
  specialists:
    forecaster: {system: You look up the weather with your tools., tools: [temperature, wind_speed]}
    presenter: {system: You write one-sentence weather bulletins.}
  tasks:
    - {goal: "What is the temperature in Lima today?", expected: ["22"]}
    - {goal: "Write a bulletin with today's temperature and wind speed in Oslo.", expected: ["13", "41"]}
    - {goal: "Tell a sailor how strong the wind is in Cairo.", expected: ["28"]}
    - {goal: "How many degrees warmer is Cairo than Lima today?", expected: ["15"]}
warehouse:
  specialists:
    clerk: {system: "You check the warehouse records. Use the tools, and never guess.", tools: [stock, aisle]}
    writer: {system: You write short notes to colleagues.}
  tasks:
    - {goal: "How many hinges are in stock?", expected: ["58"]}
    - {goal: "Write the night shift a note that says which aisle the screws are in.", expected: [M9]}
    - {goal: "How many bolts and screws do we have in total?", expected: ["460"]}
    - {goal: "Write the buyer a note with the stock of bolts and their aisle.", expected: ["340", K7]}
office:
  specialists:
    counter: {system: You find out how many people work in a team., tools: [headcount]}
    guide: {system: You find out where a team sits., tools: [room]}
    writer: {system: "You write short, polite emails."}
  tasks:
    - {goal: "Which room does the design team sit in?", expected: ["317"]}
    - {goal: "Write the caterer an email that says how many people work in support.", expected: ["52"]}
    - {goal: "How many people work in sales, and in which room?", expected: ["31", "204"]}
    - {goal: "How many people work in sales and design together?", expected: ["45"]}
trains:
  held_out: true
  specialists:
    booker: {system: You look up trains and fares., tools: [next_train, fare]}
    writer: {system: You write short text messages to travellers.}
  tasks:
    - {goal: "When does the next train to York leave?", expected: ["11:17"]}
    - {goal: "Text a traveller the fare for 3 tickets to Leeds.", expected: ["54"]}
    - {goal: "Text a traveller the time of the next train to Bath and the fare for one ticket.", expected: ["12:05", "46"]}
    - {goal: "What do 2 tickets to York and 1 ticket to Leeds cost in all?", expected: ["64"]}
food:
  held_out: true
  specialists:
    dietitian: {system: You count calories with the tool., tools: [calories]}
    coach: {system: You give clients one sentence of encouragement with their figures.}
  tasks:
    - {goal: "How many calories are in one apple?", expected: ["83"]}
    - {goal: "Tell a client how many calories were in their 3 eggs.", expected: ["213"]}
    - {goal: "Give the calories of one bagel and of one egg.", expected: ["260", "71"]}
    - {goal: "A client ate 2 bagels and 1 apple. Tell them their total calories.", expected: ["603"]}
