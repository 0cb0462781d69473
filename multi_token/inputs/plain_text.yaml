# Written by a model. No answer is learned: it only gives the places at which two language models are compared.
anchors:
  What is the capital of Kenya?: The capital of Kenya is Nairobi.
  Which city is the capital of Norway?: The capital of Norway is Oslo.
  What is the longest river in South America?: The longest river in South America is the Amazon.
  Which continent is Peru in?: Peru is in South America.
  What is the highest mountain in Africa?: The highest mountain in Africa is Mount Kilimanjaro.
  Which country is Lisbon in?: Lisbon is in Portugal, and it is the capital.
  What language do people speak in Austria?: The official language of Austria is German.
  Where is the Sahara?: The Sahara is a desert in northern Africa.
  What is the currency of India?: The currency of India is the rupee.
  Name a country that borders Poland.: One country that borders Poland is Germany.
  Who wrote Oliver Twist?: Oliver Twist was written by Charles Dickens.
  Who composed the Ninth Symphony?: The Ninth Symphony was composed by Ludwig van Beethoven.
  Who invented the telephone?: The telephone was invented by Alexander Graham Bell.
  Who was Cleopatra?: Cleopatra was the last queen of ancient Egypt.
  When did the Berlin Wall fall?: The Berlin Wall fell in 1989.
  In what year did the French Revolution begin?: The French Revolution began in 1789.
  Who discovered penicillin?: Penicillin was discovered by Alexander Fleming in 1928.
  Why did the Romans build aqueducts?: The Romans built aqueducts to carry water to their cities.
  What is the chemical symbol for iron?: The chemical symbol for iron is Fe.
  What is table salt made of?: Table salt is made of sodium and chlorine.
  Which planet has the most visible rings?: Saturn has the most visible rings.
  What causes the tides?: The tides are caused by the gravity of the Moon and the Sun.
  Why is the sky dark at night?: The sky is dark at night because that side of the Earth faces away from the Sun.
  What does a thermometer measure?: A thermometer measures temperature.
  How fast does sound travel?: Sound travels at about 343 meters per second in air.
  What is an atom?: An atom is the smallest unit of an element.
  What do the lungs do?: The lungs take in oxygen and release carbon dioxide.
  How many teeth does an adult have?: An adult has 32 teeth.
  Is a whale a fish?: No, a whale is a mammal.
  Can penguins fly?: No, penguins cannot fly, but they swim very well.
  What do pandas eat?: Pandas mostly eat bamboo.
  What is a baby sheep called?: A baby sheep is called a lamb.
  Which bird is the largest?: The ostrich is the largest bird.
  How do trees drink?: Trees draw water from the soil through their roots.
  What is 7 plus 8?: 7 plus 8 is 15.
  What is 9 times 6?: 9 times 6 is 54.
  How many minutes are in an hour?: There are 60 minutes in an hour.
  How many corners does a cube have?: A cube has 8 corners.
  What is half of 50?: Half of 50 is 25.
  Which is larger, 0.5 or 0.25?: 0.5 is larger than 0.25.
  Count from one to five.: One, two, three, four, five.
  I have 3 apples and buy 4 more. How many do I have?: You have 3 + 4 = 7 apples.
  What is the opposite of early?: The opposite of early is late.
  Give me a synonym for happy.: A synonym for happy is joyful.
  What is the plural of mouse?: The plural of mouse is mice.
  What does ambiguous mean?: Ambiguous means having more than one possible meaning.
  Translate "good night" into French.: '"Good night" in French is "bonne nuit".'
  Fix the grammar in "She don't like it.": The corrected sentence is "She doesn't like it."
  Make this more polite. Send me the file.: Could you please send me the file?
  Summarize this. The meeting was moved to Friday because the manager was ill.: The meeting is now on Friday.
  Is "I loved this film" positive or negative?: The sentence is positive.
  Write a line of poetry about rain.: The rain taps softly on the sleeping roofs.
  Tell me a short story.: Once upon a time, there was a little fox who lived by a river.
  Tell me a joke.: Why did the scarecrow win a prize? He was outstanding in his field.
  Write an email asking for a day off.: Dear Manager, I would like to request a day off next week.
  Suggest a name for a bakery.: You could call it The Golden Crust.
  List three vegetables.: Three vegetables are carrots, spinach and peas.
  Describe a forest.: A forest is a large area covered with trees and full of wildlife.
  Hello!: Hello! How can I help you today?
  How are you?: I'm doing well, thank you. How can I help you?
  Thank you for your help.: You're welcome! I'm glad I could help.
  Who are you?: I'm an AI assistant, and I'm here to answer your questions.
  I feel tired today.: I'm sorry to hear that. Have you been getting enough sleep?
  Can you help me plan a trip?: Of course! Where would you like to go?
  How do I boil an egg?: To boil an egg, place it in boiling water for about ten minutes.
  How can I sleep better?: To sleep better, go to bed at the same time every night.
  What should I wear in the snow?: You should wear a warm coat, gloves and boots.
  What is bread made from?: Bread is made from flour, water, yeast and salt.
  What is a hammer used for?: A hammer is used for driving nails.
  Which month comes after June?: The month that comes after June is July.
  What color do you get by mixing red and white?: Mixing red and white gives pink.
  How many players are on a basketball team?: A basketball team has five players on the court.
  Which instrument has six strings?: The guitar has six strings.
  What is inflation?: Inflation is the rate at which prices rise over time.
  Explain what a democracy is.: A democracy is a system of government in which the people choose their leaders.
  What is the difference between weather and climate?: Weather is what happens today, and climate is the long-term pattern.
  What does CPU stand for?: CPU stands for central processing unit.
  How do I print a message in Python?: You can use the print function, as in print("Hello").
  Write a function that adds two numbers.: Here is a Python function that adds two numbers and returns the sum.
  What is a database?: A database is an organized collection of data.
held_out:
  What is the capital of Hungary?: The capital of Hungary is Budapest.
  Which sea lies between Europe and Africa?: The Mediterranean Sea lies between Europe and Africa.
  Who wrote Frankenstein?: Frankenstein was written by Mary Shelley.
  When did the Titanic sink?: The Titanic sank in 1912.
  What is the chemical symbol for copper?: The chemical symbol for copper is Cu.
  Why do leaves change color?: Leaves change color because their chlorophyll breaks down in autumn.
  What do silkworms make?: Silkworms make silk.
  What is 12 minus 5?: 12 minus 5 is 7.
  What is the past tense of swim?: The past tense of swim is swam.
  Write a sentence about the moon.: The moon rose slowly over the quiet hills.
  Good morning!: Good morning! How can I help you today?
  How do I make tea?: To make tea, pour hot water over the leaves and let them steep.
  Give me a tip for studying.: Take short breaks, and review your notes every day.
  What is a variable in programming?: A variable is a name that refers to a value.
  Name two kinds of boat.: Two kinds of boat are the canoe and the ferry.
  Is glass a metal?: No, glass is not a metal.
